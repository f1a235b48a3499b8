from hypothesis import given
from hypothesis import strategies as st

import tiny
from spanwise.engine.text import TextStream

TOKENIZER = tiny.byte_tokenizer()


@given(st.text("ab é語🙂\n", max_size=20), st.lists(st.text("ab語", min_size=1, max_size=3), max_size=1))
def test_the_pieces_add_up_to_the_text_before_the_stop_string(text, stop):
    stream, shown = TextStream(TOKENIZER, stop), ""
    for token in TOKENIZER.encode(text):
        shown += stream.add(token)
        if stream.stopped:
            break
    assert shown + stream.finish() == (text.partition(stop[0])[0] if stop else text)
