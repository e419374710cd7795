# Which settings reach 97% on the digits soonest? For `fitrig sweep` and for `wandb sweep`.
name: digits
command: [fitrig, train, digits, --validation.stop_at_target=true, "${args}"]
method: bayes
run_cap: 20
metric: {name: optimization_metric, goal: maximize}
early_terminate: {type: hyperband, min_iter: 3}
parameters:
  batch_size: {values: [16, 32, 64]}
  model.dropout: {distribution: q_uniform, min: 0, max: 0.4, q: 0.1}
  optimizer:
    parameters:
      learning_rate: {distribution: log_uniform_values, min: 0.001, max: 0.03}
      weight_decay: {distribution: log_uniform_values, min: 0.00001, max: 0.1}
