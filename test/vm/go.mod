module github.com/millrace-io/millrace/test/vm

go 1.26.0
