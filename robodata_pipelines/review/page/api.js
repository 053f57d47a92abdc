// Requests to the server. A refusal becomes an Error with the server's own sentence.

const TIMEOUT_MILLISECONDS = 15000;
/** The first of these for a dropped or cut episode has to wait until the server has listed the recordings. */
const SLOW_ROUTES = { episode: 120000, numbers: 120000, subtasks: 120000, proposal: 120000 };

export const address = (route, values) => `api/${route}?${new URLSearchParams(values)}`;

/** `kind` is how to read the answer, such as "blob". An Error that `isRefusal` means that nothing was done. */
export async function request(route, values, kind, { signal, ...options } = {}) {
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), SLOW_ROUTES[route] ?? TIMEOUT_MILLISECONDS);
  let response;
  try {
    const signals = [timeout.signal, signal].filter(Boolean);
    response = await fetch(address(route, values), { ...options, signal: AbortSignal.any(signals) });
    clearTimeout(timer);
    if (response.ok) return await response[kind]();
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Error("The server does not answer. If it has stopped, start it again, and this page carries on.");
  }
  const answer = await response.json().catch(() => ({}));
  const error = new Error(answer.error ?? `The server failed (${response.status}). Its terminal says why.`);
  const isRefusal = response.status < 500;
  throw Object.assign(error, { isRefusal, isFinal: answer.is_final, isConflict: answer.is_conflict });
}

export const get = (route, values, options) => request(route, values, "json", options);

export function post(route, values, body) {
  const headers = { "Content-Type": "application/json" };
  return get(route, values, { method: "POST", headers, body: JSON.stringify(body) });
}
