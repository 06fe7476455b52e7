likelihood:
  skymuse:
    class: skymuse.analysis.cosmology.in_cobaya.Skymuse
    settings: /example/export/export.toml
theory:
  camb:
    extra_args:
      lmax: 3800
      lens_potential_accuracy: 2
      kmax: 4
      halofit_version: mead2016
params:
  mnu: 0.06
  logA:
    prior:
      min: 2.0
      max: 4.0
    ref:
      dist: norm
      loc: 3.044784
      scale: 0.02
    proposal: 0.02
    drop: true
  As:
    value: 'lambda logA: 1e-10 * np.exp(logA)'
    derived: false
  omch2:
    value: 0.1201075
  ombh2:
    value: 0.0223828
  h:
    value: 0.6732117
    drop: true
  H0:
    value: 'lambda h: 100 * h'
    derived: false
  n_s:
    value: 0.9660499
    drop: true
  ns:
    value: 'lambda n_s: n_s'
    derived: false
  tau:
    value: 0.05430842
  A_lens:
    value: 1.0
    drop: true
  Alens:
    value: 'lambda A_lens: A_lens'
    derived: false
sampler:
  mcmc: null
