"""A script that shows one element alone in the viewport, for a screenshot of it with a transparent background."""

# In the top layer nothing clips, fades or covers the element. A move in the DOM would reload an iframe.
MOVE_TO_TOP_LAYER = """(element, [width, height], isTransparent = false) => {
  const style = getComputedStyle(element), {zoom} = style, [x, y] = [scrollX, scrollY];
  const {background, colorScheme} = isTransparent ? {background: "none", colorScheme: "light"} : style;
  const sheet = new CSSStyleSheet(), roots = new Set([document, element.getRootNode()]);
  const important = rules => rules.replaceAll(";", " !important;");
  const own = `all: initial; display: block; position: fixed; width: ${width}px; height: ${height}px;
    background: ${background}; color-scheme: ${colorScheme}; zoom: ${zoom / element.currentCSSZoom};`;
  const move = (left, top) => sheet.replaceSync(`@layer {
    [data-loadline-lifted] { ${important(`${own} left: ${left}px; top: ${top}px;`)} }
    :root, body { ${important("background: none; color-scheme: light; transition: none;")} }
    :root, ::backdrop, :is(:modal, :popover-open):not([data-loadline-lifted]) { opacity: 0 !important }
  }`);
  move(0, 0);
  element.popover = "manual";
  element.showPopover();
  element.toggleAttribute("data-loadline-lifted");
  for (const root of roots) root.adoptedStyleSheets.push(sheet);
  const cancel = () => {
    element.popover = null;
    element.removeAttribute("data-loadline-lifted");
    for (const root of roots) root.adoptedStyleSheets = root.adoptedStyleSheets.filter(other => other !== sheet);
    for (const fade of document.documentElement.getAnimations()) if (fade instanceof CSSTransition) fade.finish();
    scrollTo({left: x, top: y, behavior: "instant"});
  };
  return {move, cancel};
}"""
