# What the `trainer` sections of the example configs share.
mp: p=f32,c=bfloat16
tracker: {type: json_logger}
log_dir: runs/logs
checkpointer: {base_path: runs/checkpoints}
# Each of these traces or compiles the step once more.
watch: {interval: 0}
log_jaxprs: false
log_xla_hlo: false
