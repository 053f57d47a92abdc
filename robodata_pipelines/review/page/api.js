// Requests to the server. A refusal becomes an Error with the server's own sentence.

export const address = (route, values) => `api/${route}?${new URLSearchParams(values)}`;

export async function request(route, values, options) {
  let response;
  try {
    response = await fetch(address(route, values), options);
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server does not answer. Start it again, and this page carries on.");
  }
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? `The server failed (${response.status}). Its terminal says why.`);
}

export const get = async (route, values, options) => (await request(route, values, options)).json();

export function post(route, values, body) {
  const headers = { "Content-Type": "application/json" };
  return get(route, values, { method: "POST", headers, body: JSON.stringify(body) });
}
