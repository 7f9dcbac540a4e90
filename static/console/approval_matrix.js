// Submits the form of a cell in the approval matrix without leaving the page. The form also works without this script.
document.addEventListener("submit", async (event) => {
  const form = event.target, { id } = form.closest(".ll-matrix td") ?? {};
  if (!id) return;
  event.preventDefault();
  form.querySelector("button").disabled = true;
  // Fetch the full page, because a live fragment has no CSRF token for the next decision.
  const options = { method: "POST", body: new FormData(form) };
  const text = await fetch(form.action, options).then((response) => response.text(), () => "");
  const fresh = new DOMParser().parseFromString(text, "text/html").getElementById(id);
  // The request was refused, or the user is signed out. Submitting again is harmless, and the response says why.
  if (!fresh) return form.submit();
  document.getElementById(id).replaceWith(fresh);
  fresh.querySelector("summary, button")?.focus({ preventScroll: true });
});
