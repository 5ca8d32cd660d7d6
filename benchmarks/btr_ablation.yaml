# BTR's fast preset, and then that preset with one part left out. docs/agents/btr.md has the results.
config:
  agent: {name: btr}
  env: {kwargs: {repeat_action_probability: 0.25}}
  run: {steps: 250k}
grid:
  env.name: [breakout, qbert]
  agent:
    - {munchausen: true}
    - {munchausen: false}
    - {network: {distribution: scalar}}
    - {initial_n_step: null, initial_discount: null}
    - {priority_exponent: 0}
    - {network: {centre_images: false}}
seeds: [1]
episodes: 30
