#include "run/train/probe_file.h"

#include <errno.h>
#include <stdlib.h>

#include "engine/comm/collectives.h"
#include "engine/model/slices.h"

static const char KIND[] = "probe";

// Its values follow it. One with no rows ends a rank's pieces.
typedef struct {
    int64_t number, row, col, rows, cols;
} Piece;

static int64_t bytes_of(const Piece *piece) {
    return piece->rows * piece->cols * (int64_t)sizeof(float);
}

static bool async_writer_failed(ProbeFile *file) {
    return fail_run(&file->error, "cannot use a temporary file: %s", strerror(errno));
}

bool is_probe_file(const char *path) {
    SafetensorsReader reader;
    const bool is =
        safetensors_open(&reader, path, &(Error){0}) && strcmp(reader.kind.text, KIND) == 0;
    safetensors_close(&reader);
    return is;
}

bool probe_file_begin(ProbeFile *file, const char *path, Error *error) {
    char *whole = path_absolute(path);
    file->writer.kind = KIND;
    if (file->comm->rank == 0)
        file->ok = safetensors_begin(&file->writer, whole, &file->error);
    else
        file->ok = (file->async_writer = tmpfile()) || async_writer_failed(file);
    free(whole);
    *error = file->error;
    return comm_all_ok(file->comm, file->ok, error);
}

static void write_piece(ProbeFile *file, const Piece *p, const float *values) {
    const Shape shape = file->writer.tensors[p->number].shape;
    const int64_t width = shape.sizes[shape.rank - 1], step = p->cols == width ? p->rows : 1;
    for (int64_t row = 0; file->ok && row < p->rows; row += step)
        file->ok =
            safetensors_write(&file->writer, (size_t)p->number, (p->row + row) * width + p->col,
                              step * p->cols, values + row * p->cols, &file->error);
}

void probe_file_add(ProbeFile *file, size_t number, int64_t row, int64_t col, Device *device,
                    Tensor box) {
    const int64_t step = min_i64(transfer_rows(box.cols), box.rows);
    float *values = reallocate(NULL, (size_t)(step * box.cols), sizeof *values);
    for (int64_t done = 0; file->ok && done < box.rows; done += step) {
        const Piece piece = {(int64_t)number, row + done, col, min_i64(step, box.rows - done),
                             box.cols};
        device_read(device, values, tensor_rows(box, done, piece.rows));
        widen_to_f32(values, box.dtype, piece.rows * piece.cols);
        if (!file->async_writer)
            write_piece(file, &piece, values);
        else if (fwrite(&piece, sizeof piece, 1, file->async_writer) != 1 ||
                 fwrite(values, (size_t)bytes_of(&piece), 1, file->async_writer) != 1)
            file->ok = async_writer_failed(file);
    }
    free(values);
}

static void send_pieces(ProbeFile *file) {
    Piece piece;
    file->ok =
        file->ok && (fseek(file->async_writer, 0, SEEK_SET) == 0 || async_writer_failed(file));
    while (file->ok && fread(&piece, sizeof piece, 1, file->async_writer) == 1) {
        void *values = reallocate(NULL, (size_t)bytes_of(&piece), 1);
        file->ok = fread(values, (size_t)bytes_of(&piece), 1, file->async_writer) == 1 ||
                   async_writer_failed(file);
        if (file->ok) {
            comm_send(file->comm, 0, &piece, sizeof piece);
            comm_send(file->comm, 0, values, bytes_of(&piece));
        }
        free(values);
    }
    file->ok = file->ok && (!ferror(file->async_writer) || async_writer_failed(file));
    comm_send(file->comm, 0, &(Piece){0}, sizeof piece);
}

static void receive_pieces(ProbeFile *file, int rank) {
    for (Piece piece = {0}; comm_receive(file->comm, rank, &piece, sizeof piece), piece.rows;) {
        float *values = reallocate(NULL, (size_t)bytes_of(&piece), 1);
        comm_receive(file->comm, rank, values, bytes_of(&piece));
        write_piece(file, &piece, values);
        free(values);
    }
}

bool probe_file_commit(ProbeFile *file, Error *error) {
    Comm *comm = file->comm;
    // In step, so that no rank waits longer than one other's turn.
    for (int rank = 1; rank < comm->size; rank++) {
        if (comm->rank == rank)
            send_pieces(file);
        else if (comm->rank == 0)
            receive_pieces(file, rank);
        comm_barrier(comm);
    }
    *error = file->error;
    return comm_all_ok(comm, file->ok, error) &&
           comm_all_ok(comm, comm->rank || safetensors_commit(&file->writer, error), error);
}

void probe_file_close(ProbeFile *file) {
    safetensors_writer_close(&file->writer);
    if (file->async_writer)
        fclose(file->async_writer);
}
