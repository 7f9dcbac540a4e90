// Applies `autofocus` after load. Unfold hides the page until its scripts have run, and a browser skips hidden fields.
addEventListener("load", () => {
  if (document.activeElement === document.body) document.querySelector("[autofocus]")?.focus();
});
