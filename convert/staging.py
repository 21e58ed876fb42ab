"""Says which folders a conversion may replace."""

from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.weights.formats.converted import MANIFEST, WEIGHTS
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.staging import OutputFolder

_ORBAX_FILES = ("_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt")


def check_output(output: Path, force: bool, sources: Collection[Path] = ()) -> None:
    """Refuses an output that must not be replaced. `output` has its links resolved, and `sources`
    are the files and folders that will be read."""
    target = _output_folder(output, force)
    for folder in output, target.work:
        if any(source.resolve().is_relative_to(folder) for source in sources):
            raise ConfigError(f"{folder} holds the model that is being converted; give another")
    target.check()


def staged(output: Path, force: bool) -> AbstractContextManager[Path]:
    """Gives an empty folder, which becomes `output` if the block ends well."""
    return _output_folder(output, force).staged()


def _output_folder(output: Path, force: bool) -> OutputFolder:
    return OutputFolder(
        path=output,
        work=output.with_name(f".{output.name}.converting"),
        writer="conversion",
        own_files=_written_by_us,
        if_foreign="--force replaces only a converted model",
        if_own=None if force else "holds a converted model; --force replaces it",
    )


def _written_by_us(output: Path) -> set[Path] | None:
    """Lists a converted model's files and tensor folders, whole or not. `None` if it is none."""
    with suppress(CheckpointError):
        match read_json(output / MANIFEST):
            case {"format_version": int(), "files": list(files), "tensors": dict(tensors)}:
                inner = (Path(WEIGHTS, name) for name in (*tensors, *_ORBAX_FILES))
                return {Path(MANIFEST), *(Path(str(file)) for file in files), *inner}
    return None
