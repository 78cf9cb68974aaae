//go:build !amd64

package header

const canRewrite = false

func rewriteFrames(*rewrite, *rewriteJob) int { return 0 }
