/**
 * Makes a double click on a button act once. Disabling the button would not do: by the second click its work
 * may be done, or another button may be in its place. A button with `data-repeats` takes every click.
 */
export function ignoreRepeatedClicks(): void {
  const ignore = (event: MouseEvent) => {
    if (event.detail < 2 || !(event.target as Element).closest("button:not([data-repeats]), a")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", ignore, { capture: true });
}
