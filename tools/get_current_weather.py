"""Fixed weather for a table of cities."""

# City: its Chinese name, degrees Celsius, condition.
CITIES = {
    "Beijing": ("北京", 28, "晴"),
    "Shanghai": ("上海", 15, "多云"),
    "Guangzhou": ("广州", 32, "闷热"),
    "Shenzhen": ("深圳", 30, "晴"),
    "Hangzhou": ("杭州", 22, "阴"),
    "Chengdu": ("成都", 18, "小雨"),
    "Wuhan": ("武汉", 25, "多云"),
    "Nanjing": ("南京", 20, "晴"),
    "Xi'an": ("西安", 16, "大风"),
    "Chongqing": ("重庆", 26, "阴"),
    "Tokyo": ("东京", 12, "晴"),
    "New York": ("纽约", 8, "多云"),
    "London": ("伦敦", 5, "小雨"),
    "Paris": ("巴黎", 10, "阴"),
    "Sydney": ("悉尼", 25, "晴朗"),
    "Amsterdam": ("阿姆斯特丹", 7, "大风"),
    "Athens": ("雅典", 17, "晴"),
    "Bangkok": ("曼谷", 34, "闷热"),
    "Berlin": ("柏林", 6, "阴"),
    "Buenos Aires": ("布宜诺斯艾利斯", 27, "晴"),
    "Cairo": ("开罗", 24, "晴"),
    "Chicago": ("芝加哥", 3, "大风"),
    "Dubai": ("迪拜", 31, "晴"),
    "Dublin": ("都柏林", 9, "小雨"),
    "Helsinki": ("赫尔辛基", -4, "小雪"),
    "Istanbul": ("伊斯坦布尔", 11, "多云"),
    "Jakarta": ("雅加达", 33, "闷热"),
    "Lima": ("利马", 23, "多云"),
    "Lisbon": ("里斯本", 19, "晴"),
    "Los Angeles": ("洛杉矶", 21, "晴"),
    "Madrid": ("马德里", 14, "晴"),
    "Moscow": ("莫斯科", -6, "小雪"),
    "Nairobi": ("内罗毕", 26, "多云"),
    "Oslo": ("奥斯陆", -2, "小雪"),
    "Rome": ("罗马", 13, "多云"),
    "Seoul": ("首尔", 4, "晴"),
    "Singapore": ("新加坡", 29, "小雨"),
    "Toronto": ("多伦多", -1, "阴"),
    "Vienna": ("维也纳", 9, "多云"),
    "Warsaw": ("华沙", 2, "阴"),
}


def _key(name: str) -> str:
    """Paris is also "paris" and "Paris, France"."""
    city = name.replace("，", ",").partition(",")[0].casefold()
    return "".join(filter(str.isalnum, city)).removesuffix("市").removesuffix("city")


BY_NAME = {_key(name): (name, *weather) for city, (zh, *weather) in CITIES.items() for name in (city, zh)}


def get_current_weather(location: str) -> dict[str, object]:
    if _key(location) not in BY_NAME:
        raise ValueError(f"unknown city {location!r}")
    city, degrees, condition = BY_NAME[_key(location)]
    return {"city": city, "temperature": f"{degrees}°C", "humidity": "65%", "condition": condition}
