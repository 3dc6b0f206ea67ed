# shellcheck shell=sh disable=SC2154  # `configure` sources this file and sets these variables.
#
# Compiles UCX once per checkout. Cargo gives ucx1-sys a new output directory for each profile
# and feature set; this hook builds into one shared directory and links each of them to it.
# With RIVELET_UCX_SYSTEM it compiles nothing, and only supplies the headers for the bindings.

cache=$RIVELET_UCX_CACHE
# The test of the prefix lets the inner `configure`, which sources this file too, run normally.
if test "$PACKAGE_NAME-$PACKAGE_VERSION" = ucx-1.12 && test -n "$cache$RIVELET_UCX_SYSTEM" && test "$prefix" != "$cache"; then
    if test -n "$RIVELET_UCX_SYSTEM"; then
        # Later releases keep 1.12's interface, so its headers serve for them too.
        for header in ucp/api/ucp_version.h uct/api/version.h; do
            sed -e 's/@MAJOR_VERSION@/1/; s/@MINOR_VERSION@/12/; s/@VERSION@/1.12.1/; s/@SCM_VERSION@//' \
                "$srcdir/src/$header.in" >"$srcdir/src/$header" || exit 1
        done
        ln -sfn "$srcdir/src" "$prefix/include"
    else
        mkdir -p "$cache"
        (
            flock 9
            test -e "$cache/done" || {
                bash "$srcdir/contrib/configure-release" --prefix="$cache" &&
                    make -j"$NUM_JOBS" &&
                    make install &&
                    touch "$cache/done"
            }
        ) 9>"$cache/lock" || exit 1
        ln -sfn "$cache/include" "$cache/lib" "$prefix/"
    fi
    # ucx1-sys runs `make` and `make install` next; leave them nothing to do.
    echo 'all install:' >Makefile
    exit 0
fi
