# For nodes that have only Ray, at the version in constraints.txt. From the repository's root:
#
#   ray job submit --working-dir . --runtime-env deploy/runtime-env.yaml -- python jobs/ewt_tagger.py ...
#
# distseq comes with the working directory. Each node installs these packages once, and keeps them for later jobs.
pip:
  - -c ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/constraints.txt
  - click
  - filelock
  - jinja2
  - markupsafe
  - jinja2
  - markupsafe
  - numba
  - numpy
  - psutil
  - pyarrow
  - ray[train,tune,default,data]
  - safetensors
  - tensorboardX
  - tensorboardX
  - torch
  - tqdm
config:
  setup_timeout_seconds: 1800 # torch with CUDA is several GB
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "60" # time to save after `ray job stop`; Ray's default is 3
excludes: [.git, docs, tests]
