"""All that differs between Linux, macOS and Windows on the Python side.

The launcher uses this before the program starts, so importing it must not import torch.
"""

import os
import platform
import signal
import stat
import subprocess
import sys
from pathlib import Path
from typing import Any, BinaryIO, NoReturn


def processor_name() -> str:
    import torch

    name = torch.cpu.get_capabilities().get("cpu_name") or "Unknown"
    return platform.machine() if name == "Unknown" else name


def cuda_libraries() -> tuple[str, str]:
    """The driver, and a library in which to find the cuBLAS that goes with torch's CUDA."""
    import torch

    if sys.platform == "win32":  # torch has loaded its cuBLAS, so the name is enough
        return "nvcuda.dll", f"cublas64_{str(torch.version.cuda).partition('.')[0]}.dll"
    return "libcuda.so.1", str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so")


if sys.platform == "win32":

    def _trusted_accounts() -> list[Any]:
        """This user, the system and the administrators."""
        import win32api
        import win32security as security

        token = security.OpenProcessToken(win32api.GetCurrentProcess(), security.TOKEN_QUERY)
        others = security.WinLocalSystemSid, security.WinBuiltinAdministratorsSid
        user = security.GetTokenInformation(token, security.TokenUser)[0]
        return [user, *map(security.CreateWellKnownSid, others)]

    def others_may_write(file: BinaryIO) -> bool:
        import msvcrt

        import ntsecuritycon as rights
        import win32security as security

        parts = security.OWNER_SECURITY_INFORMATION | security.DACL_SECURITY_INFORMATION
        handle, trusted = msvcrt.get_osfhandle(file.fileno()), _trusted_accounts()
        try:
            descriptor = security.GetSecurityInfo(handle, security.SE_FILE_OBJECT, parts)
        except security.error:
            return True
        rules = descriptor.GetSecurityDescriptorDacl()  # none lets everyone do everything
        if rules is None or descriptor.GetSecurityDescriptorOwner() not in trusted:
            return True
        reading = rights.FILE_GENERIC_READ | rights.FILE_GENERIC_EXECUTE
        return any(
            kind != security.ACCESS_DENIED_ACE_TYPE and mask & ~reading and account not in trusted
            for (kind, _), mask, *_, account in map(rules.GetAce, range(rules.GetAceCount()))
        )

    def let_others_only_read(path: Path) -> None:
        import ntsecuritycon as rights
        import win32security as security

        rules, users = security.ACL(), security.CreateWellKnownSid(security.WinBuiltinUsersSid)
        rules.AddAccessAllowedAce(security.ACL_REVISION, rights.FILE_GENERIC_READ, users)
        for account in _trusted_accounts():
            rules.AddAccessAllowedAce(security.ACL_REVISION, rights.FILE_ALL_ACCESS, account)
        alone = security.DACL_SECURITY_INFORMATION | security.PROTECTED_DACL_SECURITY_INFORMATION
        try:
            security.SetNamedSecurityInfo(
                str(path), security.SE_FILE_OBJECT, alone, None, None, rules, None
            )
        except security.error as error:
            raise OSError(0, error.strerror, str(path), error.winerror) from error

    def replace_process(command: list[str]) -> NoReturn:
        """Windows has no exec, so this process waits for the command and ends as it does."""
        import win32api
        import win32job

        # Whoever kills this process kills the command, but not the processes that it started.
        job = win32job.CreateJobObject(None, "")
        limits = win32job.QueryInformationJobObject(job, win32job.JobObjectExtendedLimitInformation)
        limits["BasicLimitInformation"]["LimitFlags"] = (
            win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            | win32job.JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK
        )
        win32job.SetInformationJobObject(job, win32job.JobObjectExtendedLimitInformation, limits)
        for interrupt in signal.SIGINT, signal.SIGBREAK:  # the console sends them to both
            signal.signal(interrupt, lambda *_: None)
        child = subprocess.Popen(command, close_fds=False)
        everything = 0x1F0FFF  # PROCESS_ALL_ACCESS
        win32job.AssignProcessToJobObject(job, win32api.OpenProcess(everything, False, child.pid))
        status = child.wait()
        os._exit(status - (status >> 31 << 32))  # as a signed int: that of Ctrl-C is over 2^31

else:

    def others_may_write(file: BinaryIO) -> bool:
        """Whether anyone but this user and the machine's administrator may change an open file."""
        status = os.fstat(file.fileno())
        is_shared = bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
        return is_shared or status.st_uid not in (os.getuid(), 0)

    def let_others_only_read(path: Path) -> None:
        path.chmod(0o644)

    def replace_process(command: list[str]) -> NoReturn:
        os.execv(command[0], command)
