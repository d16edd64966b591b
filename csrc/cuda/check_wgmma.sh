#!/bin/sh
# Runs a compiler command, and fails if ptxas says that it has serialised a kernel's wgmma. That
# halves the kernel's speed, but ptxas prints it as information, which no -Werror catches.
status=0
report=$("$@" 2>&1) || status=$?
[ -z "$report" ] || printf '%s\n' "$report" >&2
case $report in
  *C7512* | *C7513*)
    echo 'error: ptxas has serialised wgmma. See "Changing a kernel" in docs/kernels.md.' >&2
    exit 1
    ;;
esac
exit $status
