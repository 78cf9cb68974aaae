# From the top of the repository:
#   docker build -f configs/docker/Dockerfile -t millrace .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -o /millrace ./cmd/millrace

# The image starts as root, because a container's other users get no
# capabilities. Give run --user 65534:65534 to leave root after start.
FROM scratch
COPY --from=build /millrace /millrace
ENTRYPOINT ["/millrace"]
CMD ["demo"]
