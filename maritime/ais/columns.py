"""Column schema of AIS tables."""

from tidetune.maritime.io.headers import ColumnMapping, ColumnSchema
from tidetune.maritime.io.timestamps.resolver import SourceConventions

# Aliases in priority order: lowercase, without punctuation or unit suffix.
_ALIASES = {
    "vessel": "mmsi sourcemmsi userid ssvid vessel vesselid shipid ship boatid boat trackid "
    "targetid trajid",
    "time": "basedatetime timestamp datetime positiontime postime msgtime dtpos epoch epochtime "
    "unixtime unixtimestamp unix time tstamp ts t dt utc recordedat receivedat reportedat "
    "observedat received",
    "date": "date day",
    "lat": "lat latitude",
    "lon": "lon longitude long lng",
    "sog": "sog speedoverground speed groundspeed spd knots velocity",
    "cog": "cog courseoverground course crs",
    "heading": "heading trueheading hdg",
    "rot": "rot rateofturn turnrate turn",
    "status": "navigationalstatus navigationstatus navstatus navstat status",
    "length": "length vessellength shiplength loa lengthoverall",
    "width": "width vesselwidth shipwidth beam breadth",
    "ship_type": "shiptype vesseltype shipandcargotype typeofship",
    "station": "typeofmobile",
    "recording": "recordingid recording encounterid encounter scenarioid scenario sceneid scene "
    "episodeid episode runid run clipid clip sessionid session",
}
# If no alias matches, use the only column that contains a keyword: "GPS latitude", "report_time".
_KEYWORDS = {
    "vessel": {"mmsi"},
    "time": {"time", "timestamp", "datetime", "epoch"},
    "lat": {"lat", "latitude"},
    "lon": {"lon", "lng", "longitude"},
}
_VOYAGE_KEYWORDS = {"eta", "arrival", "departure", "destination", "zone"}
_FALLBACK_ALIASES = {
    "vessel": "vesselname shipname boatname name callsign imo imonumber track uid id",
    "lat": "y",
    "lon": "x",
}
REQUIRED_FIELDS = ("vessel", "time", "lat", "lon")
_KNOTS_PER_UNIT = {
    **dict.fromkeys(("", "kn", "kt", "kts", "knot", "knots"), 1.0),
    **dict.fromkeys(("kmh", "kph", "kmph"), 1000 / 1852),
    **dict.fromkeys(("ms", "mps"), 3600 / 1852),
    **dict.fromkeys(("x10", "knotsx10"), 0.1),
    "mph": 1609.344 / 1852,
}
_METERS_PER_UNIT = {
    **dict.fromkeys(("", "m", "metres", "meters"), 1.0),
    **dict.fromkeys(("ft", "feet"), 0.3048),
}
_DEGREES_PER_UNIT = dict.fromkeys(("", "deg", "degrees", "dd", "true", "degt", "wgs84"), 1.0)
_UNITS = {
    "time": dict.fromkeys(
        ("", "utc", "gmt", "z", "local", "s", "sec", "seconds", "ms", "iso"), 1.0
    ),
    "date": dict.fromkeys(("", "utc", "gmt", "local"), 1.0),
    "sog": _KNOTS_PER_UNIT,
    "rot": {"": 1.0, "degmin": 1.0},
    **dict.fromkeys(("length", "width"), _METERS_PER_UNIT),
    **dict.fromkeys(("lat", "lon", "cog", "heading"), _DEGREES_PER_UNIT),
}
AIS_SCHEMA = ColumnSchema(
    _ALIASES, REQUIRED_FIELDS, _UNITS, _KEYWORDS, _VOYAGE_KEYWORDS, _FALLBACK_ALIASES
)


def infer_conventions(mapping: ColumnMapping) -> SourceConventions:
    time_keys = " ".join(
        mapping.get_column_key(field) for field in ("date", "time") if field in mapping.indices
    )
    if time_keys == "basedatetime":  # NOAA MarineCadastre, legacy and current formats
        return SourceConventions(utc=True, dated=True, wrapped_courses=True)
    if time_keys == "timestamp" and "station" in mapping.indices:  # Danish Maritime Authority
        return SourceConventions(utc=True, dated=True, date_order="dmy")
    return SourceConventions(utc=mapping.declares_utc("date", "time"), dated="date" in time_keys)
