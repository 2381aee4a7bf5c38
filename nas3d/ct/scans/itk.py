"""SimpleITK, imported on first use: a cohort of arrays or plain DICOM trains without it."""

from typing import Any

from nas3d.errors import needing_extra


def simple_itk() -> Any:
    with needing_extra("reading this scan"):
        import SimpleITK
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)  # what matters is checked, and noted
    return SimpleITK
