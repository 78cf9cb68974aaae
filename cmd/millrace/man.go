//go:build man

package main

import (
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"
)

func init() {
	packagingCommands = append(packagingCommands, &cobra.Command{
		Use: "man FOLDER", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			root := cmd.Root()
			root.DisableAutoGenTag = true
			escapeHelp(root)
			return doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "millrace " + version(), Manual: "Millrace"}, args[0])
		},
	})
}

// The generator reads help texts as Markdown.
var markdown = strings.NewReplacer("`", "", "*", `\*`, "[", `\[`, "_", `\_`, "<", `\<`)

func escapeHelp(cmd *cobra.Command) {
	cmd.Long = markdown.Replace(cmd.Long)
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) { f.Usage = markdown.Replace(f.Usage) })
	for _, sub := range cmd.Commands() {
		escapeHelp(sub)
	}
}
