"""Settings of the CUDA-to-ROCm migrator."""

import re
import shlex
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator, model_validator

from forge_lab.errors import ForgeError
from forge_lab.settings.base import Settings
from forge_lab.settings.notebook import Device

ARCH = r"gfx[0-9a-f]{3,4}(?::(?:sramecc|xnack)[+-])*"


class MigrateSettings(Settings):
    """Settings of `forge-lab migrate`."""

    arch: str = Field(
        "auto",
        description="the AMD architecture; auto takes this machine's GPU, or else gfx942 if hipcc knows it",
    )
    include_dirs: tuple[str, ...] = Field(
        (), description="folders to search for headers, with commas; or -I DIR"
    )
    defines: tuple[str, ...] = Field(
        (), description="macros to define in the checks, with commas; or -D NAME=VALUE"
    )
    strict: bool = Field(
        False, description="also exit with 1 if anything needs review or could not be checked"
    )
    build: bool = Field(
        False, description="run the ported Makefile, CMake or setup.py, which executes your build files"
    )
    build_target: str | None = Field(
        None, min_length=1, description="what to build; none takes the default target"
    )
    run_programs: bool = Field(
        False, description="run each program, on the AMD GPU or else on a CPU emulation; or --run"
    )
    run_args: str = Field("", description="the arguments for each program, as a shell would split them")
    run_seconds: float = Field(60, gt=0, description="the time limit of each program")
    adapter: Path | None = Field(
        None, description="a tuning run whose model patches what the rules cannot fix"
    )
    endpoint: str | None = Field(
        None, description="an OpenAI-compatible server to ask for patches, such as http://localhost:8000/v1"
    )
    endpoint_model: str | None = Field(
        None, min_length=1, description="the model's name on that server; or --model"
    )
    endpoint_seconds: float = Field(120, gt=0, description="the deadline for each whole answer of the server")
    repair_tries: int = Field(3, ge=1, description="answers that the model may give to each problem")
    device: Device = "auto"

    @field_validator("arch")
    @classmethod
    def _check_arch(cls, arch: str) -> str:
        if arch != "auto" and not re.fullmatch(ARCH, arch):
            raise ValueError("it should be an AMD architecture, such as gfx90a (MI200) or gfx942 (MI300)")
        return arch

    @field_validator("include_dirs", "defines", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, (str, Path)):
            return [part.strip() for part in str(value).split(",") if part.strip()]
        return [str(part) for part in value] if isinstance(value, (list, tuple)) else value

    @field_validator("defines")
    @classmethod
    def _check_defines(cls, defines: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[A-Za-z_]\w*(?:\([\w, .]*\))?(?:=.*)?", define) for define in defines):
            raise ValueError("each should be NAME or NAME=VALUE")
        return defines

    @field_validator("run_args")
    @classmethod
    def _check_run_args(cls, arguments: str) -> str:
        shlex.split(arguments)
        return arguments

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str | None) -> str | None:
        if endpoint is not None and not re.fullmatch(
            r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::\d+)?(?:/\S*)?", endpoint
        ):
            raise ForgeError(  # the message for a ValueError quotes the value, which may hold a password
                "endpoint should be an address such as http://localhost:8000/v1, without a login. "
                "Put the server's key in FORGE_LAB_ENDPOINT_KEY."
            )
        return endpoint

    @model_validator(mode="after")
    def _check_combinations(self) -> "MigrateSettings":
        if self.endpoint and self.adapter:
            raise ValueError("Both adapter and endpoint name a model. Give one of them.")
        if bool(self.endpoint) != bool(self.endpoint_model):
            raise ValueError(
                "A server needs both its address and a model's name. Give --endpoint URL --model NAME."
            )
        if self.build_target and not self.build:
            raise ValueError("build_target does nothing by itself. Add --build.")
        return self
