#compdef moxie
local -a found
found=(${(f)"$(moxie help --complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
compadd -S '' -- ${(M)found:#*=}
compadd -- ${found:#*=}
if (( CURRENT > 2 )); then
    compset -P '*='
    _files
fi
