// Asks the server for subtasks that are carried over from another episode. They are saved only when accepted.

import { get } from "./api.js";
import { submit, submitEach } from "./deciding.js";
import { counted, report } from "./dom.js";
import { drawTimeline } from "./timeline.js";
import { chosenView } from "./viewer.js";

/** Of whichever version is published. A build may replace that while it is read, so a refusal gets a second try. */
function fetchProposal(values) {
  return get("proposal", values).catch((error) => (error.isRefusal ? get("proposal", values) : Promise.reject(error)));
}

export async function propose() {
  const view = await chosenView();
  if (!view.player) return report("No episode is shown.");
  report("Comparing motions…");
  const { dataset, id } = view.episode;
  const proposal = await fetchProposal({ dataset, id });
  const now = await chosenView();
  if (now.episode?.id === id) now.proposal = proposal.subtasks.length ? proposal : undefined;
  report(proposal.why_not);
  drawTimeline();
}

export async function accept() {
  const view = await chosenView();
  if (!view.proposal) return report("Nothing is proposed. Press P first.");
  const { subtasks } = view.proposal;
  view.proposal = undefined;
  submit(view.page, view.row, { subtasks }, "proposal", "Accepted the subtasks of");
}

/** One request an episode, so that none takes long, and the user can back out meanwhile. */
export async function acceptAll(question, page) {
  let isOpen = true;
  question.isConfirmed.then((isConfirmed) => {
    isOpen = isConfirmed;
  });
  const changes = {};
  const refused = [];
  try {
    question.wait("Comparing motions…");
    const ids = await get("unlabelled", page.query);
    for (const [place, id] of ids.entries()) {
      if (!isOpen) return;
      question.wait(`Comparing motions: ${place} of ${ids.length}…`);
      const { subtasks, why_not } = await fetchProposal({ dataset: page.query.dataset, id, only_new: true });
      if (subtasks.length) changes[id] = { subtasks };
      else if (why_not) refused.push(why_not);
    }
  } catch (error) {
    return question.wait("Nothing can be proposed", error.message);
  }
  const count = Object.keys(changes).length;
  const others = page.total - count - refused.length;
  const note = [
    refused.length > 0 && `Nothing is proposed for ${counted(refused.length, "episode")}. ${refused[0]}`,
    others > 0 && `This skips ${counted(others, "episode")} with subtasks or a drop.`,
  ]
    .filter(Boolean)
    .join(" ");
  if (!count) return question.wait("There is nothing to accept", note);
  const subject = counted(count, "episode");
  if ((await question.ask({ title: `Accept the proposed subtasks for ${subject}?`, note })) === null) return;
  submitEach(page, changes, { subtasks: null }, `The proposal for ${subject}`, `Accepted the subtasks of ${subject}`);
  (await chosenView()).proposal = undefined;
  drawTimeline();
}
