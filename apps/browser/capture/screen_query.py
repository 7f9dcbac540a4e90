"""A media query that stops matching while the page is printed.

Only a media query listener that fires during printing sees the page as it is laid out on the paper.
"""

# On a mobile profile, `innerWidth` is not the width that media queries see.
SCREEN_QUERY = """matchMedia(["width", "height"].map(side => {
  let pixels = 0;
  for (let step = 2 ** 16; step >= 1; step /= 2)
    if (matchMedia(`(${side} >= ${pixels + step}px)`).matches) pixels += step;
  return `(${pixels}px <= ${side} < ${pixels + 1}px)`;
}).join(" and "))"""
"""An expression for a `MediaQueryList` that matches the viewport's present size."""
