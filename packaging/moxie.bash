# shellcheck shell=bash
# Completion for Bash. With no answer from Moxie, it completes a file's name.
_moxie() {
    local line=${COMP_LINE:0:COMP_POINT} words
    read -r -a words <<<"$line"
    [[ $line != *[[:space:]] ]] || words+=('')
    mapfile -t COMPREPLY < <("$1" help --complete "${words[@]:1}" 2>/dev/null)
    # Bash takes what follows = for a word of its own.
    [[ ${words[-1]} != *=* ]] || COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]:-} != *= ]] || compopt -o nospace
    if [[ ${#COMPREPLY[@]} -gt 0 && ${#words[@]} -gt 2 && ${words[-1]} != @(-*|*=*) ]]; then
        mapfile -t -O ${#COMPREPLY[@]} COMPREPLY < <(compgen -o plusdirs -f -X '!*.y*ml' -- "${words[-1]}")
    fi
}
complete -o default -F _moxie moxie
