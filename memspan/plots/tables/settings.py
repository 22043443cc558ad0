"""The table of the settings with which replies were generated."""

import pandas as pd

from memspan.plots.generation import collect_generation_settings, format_setting_values
from memspan.plots.results import Panel
from memspan.plots.tables.table import Section

SETTINGS_NOTE = "The settings that the final replies were really generated with. A server reports no hardware."


def build_settings_section(panel: Panel) -> Section | None:
    records = [
        {
            "arm": arm_index,
            "replies": settings.reply_count,
            "sampling": ", ".join(
                f"{name}={format_setting_values(values)}" for name, values in sorted(settings.sampling.items())
            ),
            **{name: " or ".join(values) for name, values in settings.hardware.items()},
        }
        for arm_index, settings in collect_generation_settings(panel).items()
    ]
    if not records:
        return None
    frame = pd.DataFrame(records)
    return Section(panel, frame, frame.assign(replies=frame["replies"].map("{:,}".format)).replace("", "not recorded"))
