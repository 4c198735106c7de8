"""One fixed instant, in any IANA time zone."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

NOW = datetime(2025, 3, 7, 6, 30, tzinfo=UTC)
ZONES = {zone.casefold(): zone for zone in available_timezones() - {"localtime"}}
ZONES |= {"北京": "Asia/Shanghai", "上海": "Asia/Shanghai", "东京": "Asia/Tokyo", "纽约": "America/New_York"}
ZONES |= {"伦敦": "Europe/London", "巴黎": "Europe/Paris", "悉尼": "Australia/Sydney"}


def get_current_time(timezone: str = "Asia/Shanghai") -> dict[str, str]:
    zone = ZONES.get(timezone.strip().casefold().replace(" ", "_").removesuffix("时间"))
    if zone is None:
        raise ValueError(f"unknown time zone {timezone!r}")
    return {"datetime": f"{NOW.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M:%S}", "timezone": zone}
