"""The server's admission, with no engine behind it."""

from collections import Counter
from unittest.mock import Mock

from serve.service import Service


def service_without_engine(api_keys=(), open_outputs=()):
    """It has room for 8 outputs. `open_outputs` has their number by key."""
    info = Mock(max_model_len=256, vocab_size=256, num_slots=4)
    engine = Mock(info=info, failure=None, open_outputs=Counter(dict(open_outputs)))
    return Service(Mock(api_keys=api_keys, max_queue=4, trainer_key=None), engine)
