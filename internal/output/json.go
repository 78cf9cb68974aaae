package output

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"os"
	"strconv"
	"time"
)

// jsonWriter writes one object a line. It appends by hand, as reflection would
// be most of the daemon's work; only the flow's name needs escaping.
type jsonWriter struct {
	out     io.Writer
	file    *os.File // nil for standard output
	lines   []byte
	midLine bool // a write failed part of the way through a line

	flow       *string
	quotedFlow []byte
}

// openJSON appends, so that a restart loses nothing.
func openJSON(s Spec, env Env) (Output, error) {
	path := s.File
	w := &jsonWriter{out: env.Stdout}
	if path != "-" {
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
		if err != nil {
			return nil, err
		}
		w.out, w.file = file, file
	}
	return newQueue(w, env), nil
}

func (w *jsonWriter) write(c *chunk) (int, error) {
	w.lines = w.lines[:0]
	if w.midLine {
		w.lines = append(w.lines, '\n')
	}
	start := len(w.lines)
	for i := range c.records {
		w.lines = w.appendLine(w.lines, &c.records[i], c.bytes(&c.records[i]))
	}
	n, err := w.out.Write(w.lines)
	if n > 0 {
		w.midLine = w.lines[n-1] != '\n'
	}
	if err != nil {
		return bytes.Count(w.lines[start:max(start, n)], []byte{'\n'}), err
	}
	return len(c.records), nil
}

func (w *jsonWriter) appendLine(b []byte, r *record, payload []byte) []byte {
	if r.flow != w.flow {
		w.flow = r.flow
		w.quotedFlow, _ = json.Marshal(*r.flow) // a string cannot fail
	}
	b = time.Unix(0, r.unixNano).UTC().AppendFormat(append(b, `{"time":"`...), "2006-01-02T15:04:05.000000000Z")
	b = append(append(b, `","flow":`...), w.quotedFlow...)
	b = strconv.AppendUint(append(b, `,"tile":`...), uint64(r.tile), 10)
	b = append(append(b, `,"encap":"`...), r.encap.String()...)
	b = r.src.AppendTo(append(b, `","src":"`...))
	b = r.dst.AppendTo(append(b, `","dst":"`...))
	b = strconv.AppendInt(append(b, `","len":`...), int64(len(payload)), 10)
	if !r.isUDP {
		b = append(b, `,"udp":false`...)
	}
	b = base64.StdEncoding.AppendEncode(append(b, `,"payload":"`...), payload)
	return append(b, "\"}\n"...)
}

func (w *jsonWriter) close() error {
	if w.file == nil {
		return nil
	}
	return w.file.Close()
}
