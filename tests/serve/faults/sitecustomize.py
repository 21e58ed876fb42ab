"""On the path of a server under test. The file FAULT_FILE says what its next step does."""

import os
import sys
import time
from pathlib import Path

if "serve.engine.worker" in " ".join(sys.orig_argv):
    from jaxllm.engine.loop import EngineLoop

    def faulty_step(self, step=EngineLoop.step):
        while (fault := Path(os.environ["FAULT_FILE"]).read_text()) == "hang":
            time.sleep(0.01)
        if fault == "raise":
            raise RuntimeError("a planted fault")
        step(self)

    EngineLoop.step = faulty_step
