package config

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"unicode/utf16"
)

const maxFileSize = 4 << 20

// ReadFile refuses a file that is too large to be a configuration.
func ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is over %d MiB, the limit for a configuration file", path, maxFileSize>>20)
	}
	return data, err
}

// Normalize undoes what editors do: UTF-16, a byte order mark, and other line ends.
func Normalize(data []byte) []byte {
	if len(data) >= 2 && len(data)%2 == 0 {
		switch first := [2]byte(data); {
		case first == [2]byte{0xff, 0xfe} || first[0] != 0 && first[1] == 0:
			data = fromUTF16(data, binary.LittleEndian)
		case first == [2]byte{0xfe, 0xff} || first[0] == 0 && first[1] != 0:
			data = fromUTF16(data, binary.BigEndian)
		}
	}
	data = bytes.TrimLeft(data, "\ufeff")
	data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))
}

func fromUTF16(data []byte, order binary.ByteOrder) []byte {
	units := make([]uint16, len(data)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	return []byte(string(utf16.Decode(units)))
}
