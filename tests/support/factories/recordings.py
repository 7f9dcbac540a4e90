"""Steps as Chrome's Recorder exports them."""


def export(*steps, **more):
    return {"title": "A journey", "steps": list(steps), **more}


def navigate(url, **more):
    return {"type": "navigate", "url": url, "assertedEvents": [{"type": "navigation", "url": url, "title": ""}], **more}


def on(kind, *selectors, **more):
    return {
        "type": kind,
        "target": "main",
        "selectors": [selector if isinstance(selector, list) else [selector] for selector in selectors],
        **more,
    }


def change(value, *selectors, **more):
    return on("change", *selectors, value=value, **more)


def down(key, **more):
    return {"type": "keyDown", "target": "main", "key": key, **more}


def up(key, **more):
    return {"type": "keyUp", "target": "main", "key": key, **more}


def viewport(width, height, **more):
    device = {"deviceScaleFactor": 1, "isMobile": False, "hasTouch": False, "isLandscape": False}
    return {"type": "setViewport", "width": width, "height": height, **device, **more}
