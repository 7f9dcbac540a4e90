// A button with data-copy copies the code in its card. Over plain HTTP there is no Clipboard API, so it only selects it.
document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const code = target.closest(".ll-card").querySelector("pre");
  getSelection().selectAllChildren(code);
  await navigator.clipboard?.writeText(code.textContent);
  target.textContent = navigator.clipboard ? "Copied" : "Selected";
});
