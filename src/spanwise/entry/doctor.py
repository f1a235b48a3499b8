"""`spanwise.doctor`. It needs no torch in the caller's process, and labels a simulated machine as one."""

import logging

from spanwise.machine.doctor.examination import examine
from spanwise.machine.doctor.report import Report
from spanwise.simulator.setup import Setup


def doctor(skip_links: bool = False) -> Report:
    """Check each GPU, and whether copies between them arrive. The report has the fields of `spanwise doctor --json`.

    On a bad link a copy can hang a GPU, at worst until a reboot. `skip_links` leaves those tests out.
    """
    report = examine(not skip_links, logging.getLogger("spanwise").warning)
    return report.as_simulated() if Setup.inherited() else report
