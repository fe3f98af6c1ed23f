# shellcheck shell=bash
# Completion for Bash. If Moxie offers nothing, it completes file names.
_moxie() {
    local line=${COMP_LINE:0:COMP_POINT} words
    read -r -a words <<<"$line"
    [[ $line != *[[:space:]] ]] || words+=('')
    mapfile -t COMPREPLY < <("$1" help --complete "${words[@]:1}" 2>/dev/null)
    # Bash treats what follows = as a separate word.
    [[ ${words[-1]} != *=* ]] || COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]:-} != *= ]] || compopt -o nospace
    if [[ ${#COMPREPLY[@]} -gt 0 && ${#words[@]} -gt 2 && ${words[-1]} != @(-*|*=*) ]]; then
        mapfile -t -O ${#COMPREPLY[@]} COMPREPLY < <(compgen -o plusdirs -f -X '!*.y*ml' -- "${words[-1]}")
    fi
}
complete -o default -F _moxie moxie
