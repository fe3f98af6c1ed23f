// Reads the rows of a Parquet or Arrow file in order, on the calling thread, and writes each as
// JSON. Arrow is given only an open descriptor, so it interprets no path and opens no other file.
#include "io/data/arrow/reader.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>
#include <sys/mman.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

namespace {

using arrow::Status;
using arrow::Type;

// NOLINTBEGIN(misc-no-recursion): no deeper than Arrow's own recursion over the same schema
struct RowWriter {
    const JsonSink &sink;

    void syntax(std::string_view text) const {
        sink.syntax(sink.context, text.data(), text.size());
    }
    void string(std::string_view text) const {
        sink.string(sink.context, text.data(), text.size());
    }

    void key(std::string_view name, bool is_first) const {
        syntax(is_first ? "" : ",");
        string(name);
        syntax(":");
    }

    template <typename Real> void real(Real number) const {
        char digits[32];
        const std::string_view text(digits, std::to_chars(digits, std::end(digits), number).ptr);
        if (!std::isfinite(number)) // pandas stores a missing value as NaN
            return syntax("null");
        syntax(text);
        syntax(text.find_first_of(".e") == text.npos ? ".0" : "");
    }

    // Old writers store text as binary. Other binary data, such as an image, is only described.
    void binary(std::string_view bytes) const {
        if (arrow::util::ValidateUTF8(bytes))
            return string(bytes);
        syntax("{\"binary_bytes\":" + std::to_string(bytes.size()) + "}");
    }

    template <typename Array> static auto at(const arrow::Array &array, int64_t i) {
        return static_cast<const Array &>(array).GetView(i);
    }

    template <typename Array> void list(const arrow::Array &array, int64_t i) const {
        const auto &lists = static_cast<const Array &>(array);
        syntax("[");
        for (int64_t item = 0; item < lists.value_length(i); item++) {
            syntax(item ? "," : "");
            value(*lists.values(), lists.value_offset(i) + item);
        }
        syntax("]");
    }

    void map(const arrow::MapArray &maps, int64_t i) const {
        syntax("{");
        for (int64_t item = 0; item < maps.value_length(i); item++) {
            const int64_t entry = maps.value_offset(i) + item;
            key(text_of(*maps.keys(), entry), !item);
            value(*maps.items(), entry);
        }
        syntax("}");
    }

    // A column of structs has every field that any row has, with null where a row lacks it.
    void fields(const arrow::StructArray &structs, int64_t i) const {
        syntax("{");
        for (int f = 0, written = 0; f < structs.num_fields(); f++) {
            if (structs.field(f)->IsNull(i))
                continue;
            key(structs.type()->field(f)->name(), !written++);
            value(*structs.field(f), i);
        }
        syntax("}");
    }

    void extension(const arrow::ExtensionArray &array, int64_t i) const {
        if (array.extension_type()->extension_name() != "arrow.json")
            return value(*array.storage(), i);
        std::string json = text_of(*array.storage(), i);
        std::replace(json.begin(), json.end(), '\n', ' ');
        syntax(json);
    }

    static std::string text_of(const arrow::Array &array, int64_t i) {
        const auto scalar = array.GetScalar(i);
        if (!scalar.ok())
            throw std::runtime_error(scalar.status().message());
        return (*scalar)->ToString();
    }

    void value(const arrow::Array &array, int64_t i) const {
        using namespace arrow;
        if (array.IsNull(i))
            return syntax("null");
        // clang-format off
        switch (array.type_id()) {
        case Type::BOOL: return syntax(at<BooleanArray>(array, i) ? "true" : "false");
        case Type::INT8: return syntax(std::to_string(at<Int8Array>(array, i)));
        case Type::INT16: return syntax(std::to_string(at<Int16Array>(array, i)));
        case Type::INT32: return syntax(std::to_string(at<Int32Array>(array, i)));
        case Type::INT64: return syntax(std::to_string(at<Int64Array>(array, i)));
        case Type::UINT8: return syntax(std::to_string(at<UInt8Array>(array, i)));
        case Type::UINT16: return syntax(std::to_string(at<UInt16Array>(array, i)));
        case Type::UINT32: return syntax(std::to_string(at<UInt32Array>(array, i)));
        case Type::UINT64: { // Jansson's integers are signed
            const uint64_t number = at<UInt64Array>(array, i);
            return number >> 63 ? string(std::to_string(number)) : syntax(std::to_string(number));
        }
        case Type::HALF_FLOAT:
            return real(util::Float16::FromBits(at<HalfFloatArray>(array, i)).ToFloat());
        case Type::FLOAT: return real(at<FloatArray>(array, i));
        case Type::DOUBLE: return real(at<DoubleArray>(array, i));
        case Type::STRING: return string(at<StringArray>(array, i));
        case Type::LARGE_STRING: return string(at<LargeStringArray>(array, i));
        case Type::STRING_VIEW: return string(at<StringViewArray>(array, i));
        case Type::BINARY: return binary(at<BinaryArray>(array, i));
        case Type::LARGE_BINARY: return binary(at<LargeBinaryArray>(array, i));
        case Type::BINARY_VIEW: return binary(at<BinaryViewArray>(array, i));
        case Type::FIXED_SIZE_BINARY: return binary(at<FixedSizeBinaryArray>(array, i));
        case Type::LIST: return list<ListArray>(array, i);
        case Type::LARGE_LIST: return list<LargeListArray>(array, i);
        case Type::FIXED_SIZE_LIST: return list<FixedSizeListArray>(array, i);
        case Type::LIST_VIEW: return list<ListViewArray>(array, i);
        case Type::LARGE_LIST_VIEW: return list<LargeListViewArray>(array, i);
        case Type::MAP: return map(static_cast<const MapArray &>(array), i);
        case Type::STRUCT: return fields(static_cast<const StructArray &>(array), i);
        case Type::EXTENSION: return extension(static_cast<const ExtensionArray &>(array), i);
        case Type::DICTIONARY: {
            const auto &coded = static_cast<const DictionaryArray &>(array);
            return value(*coded.dictionary(), coded.GetValueIndex(i));
        }
        default: // clang-format on
            if (is_nested(array.type_id()))
                throw std::runtime_error("the type " + array.type()->ToString() +
                                         " is not supported");
            return string(text_of(array, i)); // dates, times and decimals
        }
    }

    void row(const arrow::RecordBatch &batch, const arrow::ArrayVector &columns, int64_t i) const {
        syntax("{");
        for (int c = 0; c < batch.num_columns(); c++) {
            key(batch.column_name(c), !c);
            value(*columns[c], i);
        }
        syntax("}");
    }
};
// NOLINTEND(misc-no-recursion)

// Maps each large buffer by itself, so that freeing it returns the memory. With malloc or with
// Arrow's own allocator, the gaps between pages of varying size make the process grow with the
// file.
class MappingPool : public arrow::ProxyMemoryPool {
    static constexpr int64_t LARGE = 1 << 18;

  public:
    MappingPool() : ProxyMemoryPool(arrow::system_memory_pool()) {
    }

    Status Allocate(int64_t size, int64_t alignment, uint8_t **out) override {
        if (size < LARGE)
            return ProxyMemoryPool::Allocate(size, alignment, out);
        void *memory =
            mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED)
            return Status::OutOfMemory("mmap failed");
        *out = static_cast<uint8_t *>(memory);
        return Status::OK();
    }

    Status Reallocate(int64_t old_size, int64_t size, int64_t alignment,
                      uint8_t **buffer) override {
        if (size < LARGE && old_size < LARGE)
            return ProxyMemoryPool::Reallocate(old_size, size, alignment, buffer);
        uint8_t *moved;
        ARROW_RETURN_NOT_OK(Allocate(size, alignment, &moved));
        std::copy_n(*buffer, std::min(old_size, size), moved);
        Free(std::exchange(*buffer, moved), old_size, alignment);
        return Status::OK();
    }

    void Free(uint8_t *buffer, int64_t size, int64_t alignment) override {
        if (size < LARGE)
            ProxyMemoryPool::Free(buffer, size, alignment);
        else
            munmap(buffer, size);
    }
};

arrow::MemoryPool *pool() {
    static MappingPool pool;
    return &pool;
}

} // namespace

struct ArrowTable {
    int fd;
    bool is_parquet;
    std::string problem;

    std::shared_ptr<arrow::io::ReadableFile> file;
    std::unique_ptr<parquet::arrow::FileReader> parquet;
    std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed; // Arrow's file format
    std::shared_ptr<arrow::RecordBatchReader> batches;          // a row group, or an Arrow stream
    int next_part = 0;                                          // of `parquet` or `indexed`

    std::shared_ptr<arrow::RecordBatch> batch;
    arrow::ArrayVector columns;
    int64_t next_row = 0, rows_read = 0;

    // By default Arrow loads whole row groups, and some files are a single row group.
    Status open_parquet() {
        parquet::ReaderProperties pages(pool());
        pages.enable_buffered_stream();
        pages.set_buffer_size(1 << 16);
        pages.set_page_checksum_verification(true);
        parquet::ArrowReaderProperties arrays(/*use_threads=*/false);
        arrays.set_pre_buffer(false);
        arrays.set_arrow_extensions_enabled(true);
        parquet::arrow::FileReaderBuilder builder;
        ARROW_RETURN_NOT_OK(builder.Open(file, pages));
        return builder.memory_pool(pool())->properties(arrays)->Build(&parquet);
    }

    Status open() {
        ARROW_ASSIGN_OR_RAISE(file, arrow::io::ReadableFile::Open(fd, pool()));
        if (is_parquet)
            return open_parquet();
        auto options = arrow::ipc::IpcReadOptions::Defaults();
        options.memory_pool = pool();
        options.use_threads = false;
        ARROW_ASSIGN_OR_RAISE(const auto magic, file->ReadAt(0, 6));
        ARROW_RETURN_NOT_OK(file->Seek(0));
        if (magic->ToString() == "ARROW1")
            return arrow::ipc::RecordBatchFileReader::Open(file, options).Value(&indexed);
        return arrow::ipc::RecordBatchStreamReader::Open(file, options).Value(&batches);
    }

    // Batches hold about 1 MiB. The limit on rows allows for values that a dictionary encodes.
    Status open_row_group() {
        const auto group = parquet->parquet_reader()->metadata()->RowGroup(next_part);
        const int64_t row_bytes =
            group->total_byte_size() / std::max<int64_t>(group->num_rows(), 1);
        parquet->set_batch_size(
            std::clamp<int64_t>((1 << 20) / std::max<int64_t>(row_bytes, 1), 1, 256));
        batches.reset();
        return parquet->GetRecordBatchReader({next_part++}).Value(&batches);
    }

    // Leaves `batch` null at the end of the file.
    Status read_batch() {
        batch.reset();
        columns.clear();
        next_row = 0;
        if (indexed && next_part < indexed->num_record_batches())
            ARROW_RETURN_NOT_OK(indexed->ReadRecordBatch(next_part++).Value(&batch));
        if (batches)
            ARROW_RETURN_NOT_OK(batches->ReadNext(&batch));
        while (!batch && parquet && next_part < parquet->num_row_groups()) {
            ARROW_RETURN_NOT_OK(open_row_group());
            ARROW_RETURN_NOT_OK(batches->ReadNext(&batch));
        }
        if (!batch)
            return Status::OK();
        if (!batch->schema()->HasDistinctFieldNames())
            return Status::Invalid("two columns have the same name");
        // An Arrow file's offsets are used as they are stored, so all of them must be checked.
        ARROW_RETURN_NOT_OK(is_parquet ? batch->Validate() : batch->ValidateFull());
        columns = batch->columns();
        return Status::OK();
    }

    Status write_row(const JsonSink &sink) {
        if (!file)
            ARROW_RETURN_NOT_OK(open());
        while (!batch || next_row == batch->num_rows()) {
            ARROW_RETURN_NOT_OK(read_batch());
            if (!batch)
                return Status::OK();
        }
        RowWriter{sink}.row(*batch, columns, next_row++);
        rows_read++;
        return Status::OK();
    }
};

namespace {

ArrowTable *open_table(int fd, bool is_parquet) {
    arrow::util::InitializeUTF8();
    ArrowTable *table = new (std::nothrow) ArrowTable;
    if (table) {
        table->fd = fd;
        table->is_parquet = is_parquet;
    }
    return table;
}

ArrowResult next_row(ArrowTable *table, const JsonSink *sink) {
    try {
        const Status status = table->write_row(*sink);
        if (status.ok())
            return table->batch ? ARROW_ROW : ARROW_END;
        table->problem = status.message();
        return status.IsOutOfMemory() ? ARROW_NO_MEMORY : ARROW_FAILED;
    } catch (const std::bad_alloc &) {
        return ARROW_NO_MEMORY;
    } catch (const std::exception &exception) {
        table->problem = exception.what();
        return ARROW_FAILED;
    }
}

const char *problem_of(const ArrowTable *table) {
    return table->problem.c_str();
}

double share_read(const ArrowTable *table) {
    const auto share = [](int64_t done, int64_t total) {
        return total > done ? double(done) / double(total) : 1;
    };
    if (table->parquet)
        return share(table->rows_read, table->parquet->parquet_reader()->metadata()->num_rows());
    if (table->indexed)
        return share(table->next_part, table->indexed->num_record_batches());
    return share(table->file->Tell().ValueOr(0), table->file->GetSize().ValueOr(0));
}

void close_table(ArrowTable *table) {
    delete table;
}

} // namespace

extern "C" __attribute__((visibility("default"))) const ArrowReader moxie_arrow_reader_1 = {
    open_table, next_row, problem_of, share_read, close_table};
