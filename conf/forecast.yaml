# Two forecasters, compared on daily sales. The file's last rows have no sales, and hold the planned promotions.
name: demand
workspace: work
data: {source: demand.csv}
series:
  id: store
  time: day
  target: sales
  frequency: D
  season: 7
  horizon: 7
  future: [promotion]
  past: [visitors]
  static: [size]
models:
  nhits: {type: nhits}
  lstm: {type: lstm}
tune:
  trials: 10
  space:
    models.nhits.input_size: [14, 28, 56]
    train.learning_rate: {low: 0.0003, high: 0.003, log: true}
