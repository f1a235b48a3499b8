// Copy buttons.

const THANKS_MS = 1500;

/** A page on plain http, at any address but localhost, has no `navigator.clipboard`. */
function copyWithCommand(text) {
  const provide = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", provide, { once: true });
  document.execCommand("copy");
  document.removeEventListener("copy", provide);
}

export async function copy(text, button) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else copyWithCommand(text);
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), THANKS_MS);
}
