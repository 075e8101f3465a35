# One model for a feed's clicks, likes and time watched. Its score is a blend of the three.
name: feed
data:
  source: impressions.csv
labels:
  - {column: click, score_weight: 1}
  - {column: like, score_weight: 5}
  - {column: log_seconds, task: regression, score_weight: 0.2}
split: {validation: 1d, test: 1d}
features:
  categorical: [userId, itemId]
  counts: [{by: userId}, {by: itemId}]
model: {type: mmoe}
mlflow: {gate: {no_label_worse: true}}
