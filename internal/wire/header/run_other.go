//go:build !amd64

package header

func rewriteFrames(*rewrite, *rewriteJob) int { return 0 }
