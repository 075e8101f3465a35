# MLPerf Training's DLRM-DCNv2 on the Criteo Terabyte logs: 26 tables of width 128, capped at 40 million rows.
# It has the reference's network and table sizes. The reference also turns each id into a synthetic multi-hot bag,
# which this does not. The sizes are stated so that `rec-spark plan` works before there is any data.
name: mlperf_dlrm_dcnv2
workspace: work
data: {source: criteo/train/day_*.gz, validation: criteo/validation/day_23.gz, format: criteo}
label: {column: label}
split: {fractions: [1, 0, 0]}
features:
  numeric: [{columns: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13], fill: 0, log: true}]
  categorical:
    - {column: C1, min_count: 1, max_size: 40000000}
    - {column: C2, min_count: 1, max_size: 39060}
    - {column: C3, min_count: 1, max_size: 17295}
    - {column: C4, min_count: 1, max_size: 7424}
    - {column: C5, min_count: 1, max_size: 20265}
    - {column: C6, min_count: 1, max_size: 3}
    - {column: C7, min_count: 1, max_size: 7122}
    - {column: C8, min_count: 1, max_size: 1543}
    - {column: C9, min_count: 1, max_size: 63}
    - {column: C10, min_count: 1, max_size: 40000000}
    - {column: C11, min_count: 1, max_size: 3067956}
    - {column: C12, min_count: 1, max_size: 405282}
    - {column: C13, min_count: 1, max_size: 10}
    - {column: C14, min_count: 1, max_size: 2209}
    - {column: C15, min_count: 1, max_size: 11938}
    - {column: C16, min_count: 1, max_size: 155}
    - {column: C17, min_count: 1, max_size: 4}
    - {column: C18, min_count: 1, max_size: 976}
    - {column: C19, min_count: 1, max_size: 14}
    - {column: C20, min_count: 1, max_size: 40000000}
    - {column: C21, min_count: 1, max_size: 40000000}
    - {column: C22, min_count: 1, max_size: 40000000}
    - {column: C23, min_count: 1, max_size: 590152}
    - {column: C24, min_count: 1, max_size: 12973}
    - {column: C25, min_count: 1, max_size: 108}
    - {column: C26, min_count: 1, max_size: 36}
model:
  type: dcn
  dim: 128
  biases: false
  bottom_layers: [512, 256]
  cross_layers: 3
  cross_rank: 512
  layers: [1024, 1024, 512, 256]
train:
  processes: 8
  batch_size: 8192  # a global batch of 65,536; on 64 GPUs, use 1024
  epochs: 1
  eval_every: 3200
  patience: null
  optimizer: adagrad
  learning_rate: 0.005
  embedding_optimizer: adagrad
  embedding_learning_rate: 0.005
  embedding_epsilon: 0.00066  # 1e-8 on the mean loss of the global batch
  id_dropout: 0
