# The classic Wide & Deep recipe, on Criteo's click logs. Point `source` at a day, or at a glob such as day_*.gz.
name: criteo_wide_deep
workspace: work
data: {source: criteo/day_0.gz, format: criteo}
label: {column: label}
split: {method: random, fractions: [0.9, 0.05, 0.05]}
features:
  numeric: [{columns: ["I*"], fill: 0, clip: 0, log: false, normalize: true}]
  categorical: ["C*"]
  crosses: [[C1, C2], [C3, C4]]
model:
  type: wide_deep
  dim: 16
  wide: [C1_x_C2, C3_x_C4]
  layers: [1024, 1024]
  dropout: 0.5
train:
  batch_size: 2720
  optimizer: adam
  learning_rate: 0.001
  max_steps: 21000
  eval_every: 4000
