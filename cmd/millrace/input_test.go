package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func TestReplayOfIdleInputEndsOnSIGTERM(t *testing.T) {
	r, w, err := os.Pipe()
	testutil.Check(t, err)
	defer r.Close()
	defer w.Close()
	frame := testframe.Spec{Payload: []byte("only")}.Build()
	file := pcapgo.NewWriter(w)
	testutil.Check(t, file.WriteFileHeader(65535, layers.LinkTypeEthernet))
	testutil.Check(t, file.WritePacket(gopacket.CaptureInfo{CaptureLength: len(frame), Length: len(frame)}, frame))

	var out testutil.Buffer
	cmd := exec.CommandContext(t.Context(), testutil.Millrace(t), "replay", "-", "--output", "json", "--summary", "-")
	cmd.Stdin = r
	cmd.Stdout = &out
	testutil.Check(t, cmd.Start())
	testutil.Eventually(t, "the packet", func() bool { return out.String() != "" })
	testutil.Check(t, cmd.Process.Signal(syscall.SIGTERM))
	testutil.Eventually(t, "the summary", func() bool { return strings.Contains(out.String(), `"frames":1,`) })
	testutil.Check(t, cmd.Wait())
}

func TestReplayEndsBeforeItsInputBegins(t *testing.T) {
	path := filepath.Join(t.TempDir(), "fifo")
	testutil.Check(t, syscall.Mkfifo(path, 0o600))
	interrupt := func() {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		var out testutil.Buffer
		status := execute(ctx, []string{"replay", path}, &out, &out)
		outcome{status: status, stderr: out.String()}.fails(t, 1, "deadline exceeded")
	}
	interrupt() // with no writer
	writer := testutil.Must(os.OpenFile(path, os.O_RDWR, 0))
	defer writer.Close()
	interrupt()
}
