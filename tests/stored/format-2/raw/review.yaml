# Decisions on episodes. `robodata review` writes this file, and every build follows it. You may edit it.
# `content` lets a decision follow a renamed recording. An entry without it goes by `source` alone.
- {source: episode_1.hdf5, decision: drop, reason: The cube fell., content: ba647cf01db26fa2-6b83e3be76d8649b}
- {source: episode_2.hdf5, task: Put it down., content: 3302b8b64d120991-f4e630d8b9e062c6}
