import pytest

from support.chat_page import ChatPage
from support.scripted_model import ScriptedModel


@pytest.fixture
def models():
    """What the server is made to list, by uid. A test may change it."""
    ready = {"status": "ready", "findings": [], "abilities": ["chat", "generate"], "context": 4096, "placement": "CPU"}
    return {
        "seer": {"uid": "seer", "name": "Seer", "images": 2, **ready},
        "talker": {"uid": "talker", "name": "Talker", "images": 0, **ready},
    }


@pytest.fixture
def script():
    with ScriptedModel() as model:
        yield model
        model.hang_up()
        model.shutdown()


@pytest.fixture
def chat(locked_page, models, script, request):
    context = locked_page.context
    context.route(
        "**/api/models", lambda route: route.fulfill(json={"can_launch": False, "models": [*models.values()]})
    )
    context.route("**/v1/chat/completions", lambda route: route.continue_(url=script.url))
    return ChatPage(request.getfixturevalue("page"))
