import logging

import transformers

from foveate.config import ModelConfig
from foveate.workers.models.loading import Pretrained


def test_warnings_of_transformers_reach_the_root_logger_and_not_the_console(
    checkpoint, caplog, capsys, monkeypatch
):
    Pretrained(ModelConfig(name=checkpoint("text")))
    logger = transformers.logging.get_logger("transformers.modeling_utils")
    logger.warning("The fast path is not available.")
    assert caplog.messages[-1] == "The fast path is not available."

    # As outside pytest, which hangs handlers of its own on both loggers.
    library = logging.getLogger("transformers")
    own = [each for each in library.handlers if not type(each).__module__.startswith("_pytest")]
    assert not any(isinstance(each, logging.StreamHandler) for each in own)
    monkeypatch.setattr(library, "handlers", own)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    logger.warning("Nobody listens.")
    assert "Nobody listens." not in capsys.readouterr().err
