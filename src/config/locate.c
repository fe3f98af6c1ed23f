// Pins a recipe's model and tokenizer.
#include "config/recipe.h"

bool recipe_locate(Recipe *recipe, const Notes *notes, Error *error) {
    if (!recipe->data.tokenizer)
        recipe->data.tokenizer = string_copy("bytes");
    return true;
}
