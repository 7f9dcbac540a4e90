// Hides file inputs' change events from Unfold, which would write the file's name into the nearest text field.
document.addEventListener("change", (event) => event.target.type === "file" && event.stopPropagation(), true);
