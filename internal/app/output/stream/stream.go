// Package stream sends framed payloads over TCP, TLS or a Unix socket.
package stream

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/internal/app/output/deliver"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/queue"
)

const (
	form = "stream:{HOST:PORT|unix:PATH}"
	// maxPath is the size of sun_path, less its terminator.
	maxPath = 107
)

// Kind is the output stream.
var Kind = kind.Kind{
	Name: "stream", Form: form, Queued: true, Credentials: true, Events: deliver.Events,
	New: func() kind.Config { return &config{framing: "length"} },
}

var unframeable = queue.NewReason("unframeable")

type config struct {
	endpoint deliver.Endpoint
	framing  string
}

func (c *config) Options() []kind.Option {
	parse := func(name string) (string, error) {
		if framings[name] == nil {
			return "", errors.New("want length, newline or rfc6587")
		}
		return name, nil
	}
	framing := kind.NewOption("framing", "length|newline|rfc6587", &c.framing, parse, func(name string) string { return name })
	return append([]kind.Option{framing}, c.endpoint.TLSOptions()...)
}

func (c *config) Parse(target string) (kind.Description, error) {
	if path, isUnix := strings.CutPrefix(target, "unix:"); isUnix {
		if path == "" || len(path) > maxPath {
			return kind.Description{}, fmt.Errorf("the path of a Unix socket has 1 to %d bytes", maxPath)
		}
		c.endpoint.Unix = true
		c.endpoint.Address = path
		return kind.Description{Target: target}, c.endpoint.CheckTLS()
	}
	if _, _, err := deliver.SplitTarget(target, form); err != nil {
		return kind.Description{}, err
	}
	err := c.endpoint.ParseAddress(target, form)
	return kind.Description{Target: c.endpoint.Address}, err
}

func (c *config) Prepare(_ context.Context, env kind.Env) (kind.Output, error) {
	return deliver.New(&c.endpoint, env, c.connect, unframeable)
}

// A framing appends a payload's frame. With an error, it appends nothing.
type framing func(b, payload []byte) ([]byte, error)

var framings = map[string]framing{"length": appendWithLength, "newline": appendLine, "rfc6587": appendOctetCounted}

var (
	errNewline = errors.New("a payload holds a newline before its end; use framing=rfc6587 or framing=length")
	errEmpty   = errors.New("a payload is empty, and RFC 6587 has no frame for that")
)

func appendWithLength(b, payload []byte) ([]byte, error) {
	b = binary.BigEndian.AppendUint32(b, uint32(len(payload)))
	return append(b, payload...), nil
}

// appendLine refuses an inner newline. Passing it on would let a sender forge a
// second message, and escaping it would change the payload for good.
func appendLine(b, payload []byte) ([]byte, error) {
	line := bytes.TrimSuffix(payload, []byte{'\n'})
	if bytes.IndexByte(line, '\n') >= 0 {
		return b, errNewline
	}
	return append(append(b, line...), '\n'), nil
}

// appendOctetCounted follows section 3.4.1 of RFC 6587.
func appendOctetCounted(b, payload []byte) ([]byte, error) {
	if len(payload) == 0 {
		return b, errEmpty
	}
	b = strconv.AppendInt(b, int64(len(payload)), 10)
	return append(append(b, ' '), payload...), nil
}
