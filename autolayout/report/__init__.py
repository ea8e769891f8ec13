"""One JSON record and its renderings. Nothing here imports torch."""

from autolayout.report.files import check_writable
from autolayout.report.record import Report

__all__ = ["Report", "check_writable"]
