- {source: 1.h5, decision: drop, reason: It slipped.}
- {source: 2.h5, ranges: [[0, 0.1], [0.2, 0.3]]}
- source: 3.h5
  subtasks: [{at: 0, text: reach}, {at: 0.1, text: place}]
  marks: {intervention: [[0.1, 0.2]]}
  rating: 4
