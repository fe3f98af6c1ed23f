function __moxie_complete
    set -l typed (commandline --current-token --cut-at-cursor)
    set -l before (commandline --current-process --tokenize --cut-at-cursor)
    moxie help --complete $before[2..] "$typed" 2>/dev/null
end
complete --command moxie --condition __fish_use_subcommand --no-files
complete --command moxie --arguments '(__moxie_complete)'
