import { byId } from "./dom.js";

let toastTimer, latestLoad, failedLoad;

export function toast(message) {
  const node = byId("toast");
  node.textContent = message;
  node.togglePopover(false); // shown anew, it lies above any dialog
  node.togglePopover(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => node.togglePopover(false), 4000);
}

/** An event handler that runs once at a time, and whose failure is shown to the user. */
export function action(work) {
  let isBusy = false;
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    try {
      await work(event);
    } catch (error) {
      if (error.status !== 401) toast(error.message);
    } finally {
      isBusy = false;
    }
  };
}

/** An event handler that fills the current view. If it fails, it runs again when the gateway next answers. */
export const loading = (load) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  const attempt = (latestLoad = {});
  let problem = (failedLoad = null);
  try {
    await load();
  } catch (error) {
    problem = error.status === 401 ? null : error.message;
  }
  if (attempt !== latestLoad) return;
  failedLoad = problem && load;
  Object.assign(byId("load-problem"), { hidden: !problem, textContent: problem && `${problem} This view will load again by itself.` });
};

export const retryLoading = () => failedLoad && loading(failedLoad)();

/** Whether the entry may be erased. The user is asked first if it is pinned or is an FAQ row. */
export function mayErase({ pinned, faq }) {
  if (!pinned && !faq) return true;
  const dialog = byId("confirm");
  byId("confirm-title").textContent = faq ? "Erase an FAQ answer?" : "Erase a pinned answer?";
  byId("confirm-text").textContent = faq
    ? "No question will get this answer, not even its own, until you import the FAQ again."
    : "This answer was pinned so that it stays. It will be erased for every question, and that cannot be undone.";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "erase")));
}

byId("confirm-no").onclick = () => byId("confirm").close();
byId("confirm-yes").onclick = () => byId("confirm").close("erase");

// The second click of a double click would repeat an action, or land on whatever the first one revealed.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button, .list tr")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
