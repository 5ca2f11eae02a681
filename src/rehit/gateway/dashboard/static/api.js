const TOKEN = "rehit-admin-token"; // kept for this tab only
const READ_MS = 60_000;

export const session = {
  get token() {
    return sessionStorage.getItem(TOKEN);
  },
  set token(value) {
    if (value) sessionStorage.setItem(TOKEN, value);
    else sessionStorage.removeItem(TOKEN);
  },
  onRefused() {},
};

async function call(route, options = {}) {
  const token = session.token ?? "";
  // A header carries bytes, so the token goes as its UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token));
  const headers = { authorization: `Bearer ${bytes}`, "content-type": "application/json" };
  const reply = await fetch(`api/${route}`, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  if (reply.ok) return reply.json();
  if (reply.status === 401 && token === session.token) session.onRefused();
  const body = await reply.json().catch(() => null);
  const message = body?.error?.message ?? `The gateway answered with status ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

/** A frozen gateway keeps its connections open, so every read has a time limit. */
export const get = (route, query, limit = READ_MS) =>
  call(query ? `${route}?${new URLSearchParams(query)}` : route, { signal: AbortSignal.timeout(limit) });
export const post = (route, body) => call(route, { method: "POST", body: JSON.stringify(body) });
